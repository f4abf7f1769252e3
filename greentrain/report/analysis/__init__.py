"""From ledgers to figures. Nothing here knows how a report is worded or shown."""
