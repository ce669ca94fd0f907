"""The WCA slides' two studies, as pictures."""
