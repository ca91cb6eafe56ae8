# @package _global_
# Keeps every layer's last 50 steps on the device, and writes where a NaN or a spike began. Observes only.
defaults:
  - base
  - /monitors: [
      record_batch, record_weights, record_inputs, record_outputs, record_output_grads, record_grads, record_run,
      incident_on_loss, incident_on_grad]
