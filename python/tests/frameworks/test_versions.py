"""What an import says when its framework is missing or unsupported."""

import importlib
import sys
from importlib import metadata

import pytest

DISTRIBUTIONS = {
    "accelerate": "accelerate",
    "fastai": "fastai",
    "torch_frame": "pytorch-frame",
    "transformers": "transformers",
}


@pytest.fixture
def refusal(monkeypatch):
    def refusal(name, version):
        def version_of(distribution, real=metadata.version):
            if distribution != DISTRIBUTIONS[name]:
                return real(distribution)
            if version is None:
                raise metadata.PackageNotFoundError(distribution)
            return version

        monkeypatch.setattr(metadata, "version", version_of)
        monkeypatch.delitem(sys.modules, f"pinlane.{name}", raising=False)
        with pytest.raises(ImportError) as caught:
            importlib.import_module(f"pinlane.{name}")
        return str(caught.value)

    return refusal


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_missing_framework_is_named(refusal, name):
    message = refusal(name, None)
    assert f"which is not installed: pip install '{DISTRIBUTIONS[name]}>=" in message


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("version", ["0.2.9", "99.0.0.dev0", "unknown"])
def test_an_unsupported_release_is_named_with_the_supported_ones(refusal, name, version):
    distribution = DISTRIBUTIONS[name]
    expected = f"does not support {distribution} {version}: pip install '{distribution}>="
    assert expected in refusal(name, version)


def test_a_release_that_has_moved_a_hook_is_refused(refusal, monkeypatch):
    monkeypatch.delattr("transformers.trainer.skip_first_batches")
    message = refusal("transformers", "5.99.0")
    assert "transformers 5.99.0, which has no transformers.trainer.skip_first" in message


def test_a_fastai_that_does_not_import_names_the_torch_that_it_needs(
    refusal, monkeypatch, tmp_path
):
    (tmp_path / "fastai.py").write_text("import torch; torch.removed_since")
    monkeypatch.syspath_prepend(tmp_path)
    message = refusal("fastai", "2.8.12")
    assert f"does not import with torch {metadata.version('torch')}" in message
    assert "removed_since" in message and "known to work with torch 2.4.1 and 2.11.0" in message
