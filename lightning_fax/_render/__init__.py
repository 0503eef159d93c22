"""The text, the pages and the CSV files of every result. This folder computes no statistic."""
