# @package _global_
# A few charts that suit any model. Observes only.
defaults:
  - base
  - /monitors: [loss, grad_norm, param_norm, step_time, epoch_time]
