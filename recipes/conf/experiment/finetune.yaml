# @package _global_
# python recipes/train.py experiment=finetune
# Low-rank adapters on a frozen body: how far each block drifts, and the audit of what trains.
defaults:
  - override /monitorkit: finetune

model:
  _target_: variants.AdaptedGPT
  rank: 4
trainer:
  max_steps: 100
