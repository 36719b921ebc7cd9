"""What the other packages need from the machine: files, locks, processes, ranks, remote stores and progress."""
