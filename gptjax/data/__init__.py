"""From the user's files to batches: sources and readers, spool and corpus, build, batches."""
