"""Speed and memory, each as a ratio within one run. These fill the tables of docs/speed.md."""
