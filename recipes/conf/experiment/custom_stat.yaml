# @package _global_
# python recipes/train.py experiment=custom_stat
# A stat of your own, from custom_stats.py.
defaults:
  - override /monitors: [grad_norm]

monitors:
  attention:
    source: param
    stats: custom_stats:spectrum
    layers: 'attn\.qkv\.weight'
    every: 50
