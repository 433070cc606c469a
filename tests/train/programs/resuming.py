"""Trains, or goes on from the last checkpoint: resuming.py FOLDER EPOCHS."""

import sys

import optax

import sdjax
from sdjax.listeners import CheckpointListener
from tests.support import batches, network

folder, epochs = sys.argv[1], int(sys.argv[2])
updater = optax.adamw(optax.cosine_decay_schedule(0.05, 1000))
saver = CheckpointListener(folder, save_every_n_iterations=3, keep_last=2)
if saver.last_checkpoint():
    sd = saver.load_last_checkpoint(updater=updater)
else:
    sd = network(seed=3)
    sd.training_config = sdjax.TrainingConfig(updater, features="x", labels="y", accumulation_steps=2)
(data,) = batches(count=1, size=56)
sd.fit(data, epochs - sd.training_config.epoch_count, batch_size=8, shuffle=True, listeners=saver)
sd.save(f"{folder}/final.sdjax")
