# @package _global_
# Looks for the bugs that raise no error, in the first 60 steps. Observes only.
defaults:
  - base
  - /monitors: [
      not_in_optimizer, no_gradient, updates_lost, stale_gradients, zero_lr, eval_mode, random_eval, softmax_twice,
      missing_log, loss_broadcast, sample_mixing, future_leak, input_scale, repeated_batches, dead_layers,
      diverging_early, diverging_loss, diverging_gradients, replica_drift, data_bound]
