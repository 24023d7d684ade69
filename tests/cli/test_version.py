from importlib import metadata


def test_the_version_is_the_installed_one(mirgen):
    assert mirgen("--version") == f"mirgen {metadata.version('mirgen')}\n"


def test_a_copy_that_is_not_installed_says_so(mirgen, monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", absent)
    assert "not installed" in mirgen("--version", 1)
