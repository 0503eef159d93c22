"""``audit``: parts that predictions follow, failing slices, wrong labels and copies."""
