"""The two archives of TensorFlow models, and how their cases are judged."""

import functools
import io
import json
import zipfile

import numpy as np

from tests.support import corpus, corpus_folder


@functools.cache
def archive(name):
    return zipfile.ZipFile(corpus(name))


def cases_of(name):
    """The cases of an archive; one that stands for them all, and skips, if it is not there."""
    return json.loads(archive(name).read("index.json")) if (corpus_folder() / name).exists() else [{"name": name}]


def arrays_of(name, case):
    return dict(np.load(io.BytesIO(archive(name).read(f"{case['name']}/arrays.npz"))))


def assert_matches(got, want, rtol, atol):
    assert got.shape == want.shape
    if want.dtype.kind in "fc":
        wide = np.promote_types(want.dtype, np.float64)
        np.testing.assert_allclose(got.astype(wide), want.astype(wide), rtol, atol, equal_nan=True)
    else:
        np.testing.assert_array_equal(got, want)
