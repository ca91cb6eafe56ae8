# @package _global_
# The signals that come before a Transformer diverges, with warnings that name the remedy. Observes only.
defaults:
  - base
  - /monitors: [
      attention_logits, attention_entropy, log_z, grad_rms_vs_eps, update_ratio, stability/adam_rms, residual_growth]
