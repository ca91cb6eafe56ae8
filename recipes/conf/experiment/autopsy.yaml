# @package _global_
# python recipes/train.py experiment=autopsy
# A loss that is 0/0 for a rare sample, traced to its line and to that sample.
defaults:
  - override /monitorkit: autopsy

model:
  _target_: mistakes.LettersOnly
data:
  _target_: data.NamedText
trainer:
  max_steps: 100
