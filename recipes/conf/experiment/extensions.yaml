# @package _global_
# python recipes/train.py experiment=extensions
# A source, a mergeable stat and a sink of your own, from extensions.py.
defaults:
  - override /monitors: [grad_norm]

monitors:
  against_momentum:
    source: extensions:Agreement
    stats: [extensions:negative_frac, rms]
    group_by: [total, block]
    start: 1

callbacks:
  monitorkit:
    sinks:
      - _target_: extensions.JsonLines
        path: ${hydra:runtime.output_dir}/values.jsonl
