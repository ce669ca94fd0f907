"""What every layer shares: errors, options, results, files and devices."""
