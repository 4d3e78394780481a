"""A harness for each parser of ours. Each has `check`, which takes any bytes, `SEEDS` and a dictionary of `WORDS`."""

HARNESSES = ("quantities", "metric_text", "protobuf", "streamed_json", "sharing_annotations")
