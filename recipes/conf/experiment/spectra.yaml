# @package _global_
# python recipes/train.py experiment=spectra
# At a high rate, the spectral norms of the weights grow and their stable ranks collapse.
defaults:
  - override /monitors: [loss, weight_spectra]

monitors:
  weight_spectra:
    every: 20
model:
  lr: 3e-2
trainer:
  max_steps: 100
