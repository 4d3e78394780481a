"""From metric text to readings of GPUs, each with its age, joined to cards and pods. No I/O and no clock."""
