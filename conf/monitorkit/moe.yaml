# @package _global_
# The routers and the experts of a mixture, with a finding when experts die or get no weight. Observes only.
defaults:
  - base
  - /monitors: [expert_load, dead_experts, sinking_gates, expert_grad_norm, expert_update_ratio]
