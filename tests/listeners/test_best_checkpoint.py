"""Keeping the best checkpoint, and how epochs are numbered."""

import io
import re

import numpy as np
import pytest

import sdjax
from sdjax.listeners import CheckpointListener, EarlyStoppingListener, ProgressBarListener, ScoreListener

TRAIN, HELD_OUT = {"y": np.float32(8)}, {"y": np.float32(6)}


def model():
    """Its weight goes 4, 6, 7, 7.5, so that it is best for HELD_OUT after two epochs."""
    sd = sdjax.SameDiff()
    sd.set_loss_variables((sd.var("w", 0.0) - sd.placeholder("y", ())) ** 2)
    sd.training_config = sdjax.TrainingConfig(sdjax.train.Sgd(0.25))
    return sd


def test_the_best_is_kept_apart_from_the_last(tmp_path):
    saver = CheckpointListener(tmp_path, save_every_n_epochs=1, keep_last=1, keep_best=True)
    model().fit(TRAIN, 4, validation=HELD_OUT, listeners=saver)
    assert len(list(tmp_path.iterdir())) == 2
    assert (saver.best_checkpoint().epoch, saver.best_checkpoint().score) == (2, 0)
    assert CheckpointListener.load_best_checkpoint(tmp_path)["w"].value == 6
    resumed = saver.load_last_checkpoint()
    resumed.fit(TRAIN, 2, validation=HELD_OUT, listeners=CheckpointListener(tmp_path, keep_best=True))
    assert saver.best_checkpoint().epoch == 2


@pytest.mark.parametrize(
    ("options", "weight"), [({"keep_best": True}, 7), ({"keep_best": lambda sd: -sd["w"].value, "mode": "max"}, 4)]
)
def test_the_score_is_the_loss_without_validation_or_a_function(tmp_path, options, weight):
    model().fit(TRAIN, 3, listeners=CheckpointListener(tmp_path, **options))
    assert CheckpointListener.load_best_checkpoint(tmp_path)["w"].value == weight


def test_a_new_run_does_not_overwrite_anothers_best_unless_told_to(tmp_path):
    model().fit(TRAIN, 3, listeners=CheckpointListener(tmp_path, keep_best=True))
    (warmed_up := model()).fit(TRAIN)
    for other in (model(), warmed_up):
        with pytest.raises(sdjax.GraphError, match="came further"):
            other.fit(TRAIN, listeners=CheckpointListener(tmp_path, keep_best=True))
    model().fit(TRAIN, listeners=CheckpointListener(tmp_path, keep_best=True, delete_existing=True))
    assert len(list(tmp_path.iterdir())) == 1 and CheckpointListener.best_checkpoint(tmp_path).score == 64


def test_epochs_are_numbered_alike_everywhere(tmp_path, capsys):
    sd, bar, stopper = model(), io.StringIO(), EarlyStoppingListener(patience=1)
    sd.fit(TRAIN)
    saver = CheckpointListener(tmp_path, save_every_n_epochs=1, keep_best=True)
    history = sd.fit(
        TRAIN, 5, validation=HELD_OUT, listeners=[ScoreListener(1), ProgressBarListener(file=bar), stopper, saver]
    )
    assert history.to_table()["epoch"] == [2, 3] == [each.epoch for each in saver.available_checkpoints()]
    assert (stopper.best_epoch, stopper.stopped_epoch) == (saver.best_checkpoint().epoch, 3) == (2, 3)
    for text in (capsys.readouterr().out, bar.getvalue()):
        assert set(re.findall(r"epoch (\d+)", text)) == {"2", "3"}


def test_a_maximised_loss_is_best_when_it_is_highest(tmp_path):
    sd, stopper = model(), EarlyStoppingListener()
    sd.training_config.minimize = False
    sd.fit(TRAIN, 3, listeners=[stopper, saver := CheckpointListener(tmp_path, keep_best=True)])
    assert stopper.best_epoch == saver.best_checkpoint().epoch == 3
