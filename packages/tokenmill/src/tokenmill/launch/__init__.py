"""Starting the services on this machine, keeping them running, and stopping them."""
