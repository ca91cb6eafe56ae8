"""The names that the writer and the readers of a local record share. `docs/outputs.md` describes the format."""

FILE_NAME = "record.jsonl"
FORMAT = "monitorkit-record"
VERSION = 1

INCIDENTS = "incidents"
INCIDENT_FORMAT = "monitorkit-incident"
INCIDENT_VERSION = 1
