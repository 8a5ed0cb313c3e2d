"""What a sweep found: tables, statistics and its winner."""
