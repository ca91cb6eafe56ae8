# @package _global_
# Per-channel ranges and norms for quantisation and pruning, to files. Observes only.
defaults:
  - base
  - /monitors: [channel_range, input_channel_range, channel_norms]
