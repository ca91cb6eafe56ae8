"""Running a plan: due jobs -> tensors -> summaries -> stats -> reports."""
