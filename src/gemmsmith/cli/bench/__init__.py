"""`gemmsmith bench`: our products against their rivals, built on the public interface alone."""
