# @package _global_
# python recipes/train.py experiment=doctor
# Three bugs that raise no error: a detached embedding, a head that no optimizer holds, and a softmax too many.
defaults:
  - override /monitorkit: [health, doctor]

model:
  _target_: mistakes.ThreeBugs
trainer:
  max_steps: 100
