"""What long-running commands share: the worker, the control loop, leader election, the listener, events and logs."""
