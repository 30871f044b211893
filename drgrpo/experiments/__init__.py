"""Does it learn more per accelerator-hour? Probes and profiles before a run, and studies that compare runs."""
