/// Builds an [`Invalid`](crate::Invalid) from a format string.
#[macro_export]
macro_rules! invalid {
    ($($message:tt)*) => { $crate::Invalid(format!($($message)*)) };
}

/// Stores a type as its text, so that reading it back goes through `FromStr` and its checks.
#[macro_export]
macro_rules! serde_as_text {
    ($($name:ty),+) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_str($crate::config::Parsed::default())
            }
        }
    )+};
}

/// Declares a string that only its `FromStr` builds, so that holding one proves it valid.
macro_rules! checked_string {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Box<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::borrow::Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }

        serde_as_text!($name);
    };
}

/// Stores a type as its DER: as bytes in binary formats and as base64 in JSON.
macro_rules! serde_as_der {
    ($name:ty) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                $crate::der::serialize(self.der(), serializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::from_der($crate::der::deserialize(deserializer)?)
                    .map_err(serde::de::Error::custom)
            }
        }
    };
}
