"""What runs inside a traced process. Standard library only, no threads and no sockets."""
