import transformers

from tests.families import models, page


def test_the_page_of_models_lists_the_installed_families():
    """If this fails, run tools/model_table.py."""
    assert sorted(page.read()) == models.FAMILIES
    assert f"transformers {transformers.__version__}," in page.FILE.read_text()
