"""The notices of `collector serve --notify`: finding them in the store, wording them, and posting them."""
