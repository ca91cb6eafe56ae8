# @package _global_
# Skips a non-finite step, and replays it to find the op, the line and the samples.
defaults:
  - base
  - /monitors: [
      skip_nonfinite, record_batch, record_weights, record_inputs, record_outputs, record_output_grads, record_grads,
      record_run, autopsy/incident_on_loss, autopsy/incident_on_grad]
