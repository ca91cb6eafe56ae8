# @package _global_
# Skips steps with non-finite or spiking gradients, and warns of spikes in the loss.
defaults:
  - base
  - /monitors: [skip_nonfinite, guarded/skip_spikes, loss_spikes]
