"""What ``audit`` looks for: parts that predictions follow, failing slices, wrong labels and near copies."""
