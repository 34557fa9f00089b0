"""What starts, stops and watches the programs under test."""
