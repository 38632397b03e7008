"""What the plug-ins of all engines share."""
