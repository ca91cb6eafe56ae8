# @package _global_
# python recipes/train.py experiment=clipping
# The gradient norm on both sides of a tight clip, at every step.
defaults:
  - override /monitors: [grad_norm, clipped_grad_norm]

monitorkit:
  every: 1

monitors:
  grad_norm:
    group_by: [total]

trainer:
  gradient_clip_val: 0.5
