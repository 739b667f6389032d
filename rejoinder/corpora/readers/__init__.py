"""One reader for each format. All yield `Dialogue`s of untokenised text."""
