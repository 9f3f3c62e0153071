/// The `dyn Trait` types that an event also counts as.
#[derive(Debug)]
pub struct Supertypes<E>(std::marker::PhantomData<E>);
