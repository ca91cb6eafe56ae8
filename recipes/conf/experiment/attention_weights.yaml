# @package _global_
# python recipes/train.py experiment=attention_weights
# How the attention matrices move, one chart for each.
defaults:
  - override /monitors: [grad_norm, weight_stats]

monitors:
  weight_stats:
    layers: 'attn\.(qkv|proj)\.weight$'
    stats: [std, absmax]
    group_by: [tensor]
