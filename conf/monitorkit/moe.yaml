# @package _global_
# The routers and the experts of a mixture, with a finding when experts die. Observes only.
defaults:
  - base
  - /monitors: [expert_load, dead_experts, expert_grad_norm, expert_update_ratio]
