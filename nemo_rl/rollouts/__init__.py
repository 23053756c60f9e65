"""From prompts to scored samples."""
