"""From journals to a timeline, and from the timeline to findings. Needs neither torch nor a live process."""
