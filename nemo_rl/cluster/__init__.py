"""Where work runs: in this process for one worker, in Ray actors for more."""
