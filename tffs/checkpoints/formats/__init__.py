"""One module per format. Each turns index bytes into records, and schedules nothing."""
