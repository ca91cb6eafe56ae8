# @package _global_
# python recipes/train.py experiment=moe
# Routers that collapse onto a few experts. With `model.balance=0.05` they do not.
defaults:
  - override /monitorkit: [health, moe]

model:
  _target_: variants.MixtureGPT
  width: 32
  depth: 2
  lr: 1e-1
  experts: 8
  balance: 0.0
data:
  context: 32
trainer:
  max_steps: 200
