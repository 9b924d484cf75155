"""What one rank's trace shows. A worker works this out as it reads the trace."""
