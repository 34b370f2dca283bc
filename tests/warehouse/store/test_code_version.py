from purgeline.warehouse.store.code_version import find_imported_modules, parse_source


def test_imports_inside_functions_count():
    assert "purgeline.ml.training.loop" in find_imported_modules("purgeline.ml.models.neural")


def test_a_fit_depends_on_no_other_model_and_on_no_drawing():
    modules = find_imported_modules("purgeline.assets.steps.training.fits") | find_imported_modules(
        "purgeline.ml.models.quantile.marginal"
    )
    assert "purgeline.assets.model_io.data_loader" in modules
    assert not [name for name in modules if ".report" in name or name.endswith(("boosted", "quantile.head"))]


def test_the_report_depends_on_its_figures():
    assert "purgeline.warehouse.report.figures.skill" in find_imported_modules("purgeline.warehouse.report.html_report")


def test_a_fit_depends_on_no_downloader_and_on_no_file_parser():
    modules = find_imported_modules("purgeline.assets.steps.training.fits")
    assert not [
        name for name in modules if ".downloads" in name or name.endswith(("dataset.files", "ingest.bar_file_loader"))
    ]


SOURCE = '''"""A module."""
def add_one(value):
    """Add one."""
    return value + 1
'''


def test_comments_docstrings_and_formatting_do_not_change_a_syntax_digest():
    edited = "# A comment.\n\ndef add_one( value ):\n    return (value\n + 1)  # Another.\n"
    assert parse_source(edited) == parse_source(SOURCE)


def test_a_constant_changes_a_syntax_digest():
    assert parse_source(SOURCE.replace("1", "2")) != parse_source(SOURCE)
