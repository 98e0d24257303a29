// A view's whole state is in the address, as #view?name=value, so that it can be copied, reloaded and gone back to.
export function current() {
  const [view, ...query] = location.hash.slice(1).split("?");
  return { view, asked: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

export function query(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => value != null)).toString();
}

export function address(view, values = {}) {
  return query(values) ? `#${view}?${query(values)}` : `#${view}`;
}

// The address of this view with some values changed. null takes one away.
export const changed = (values) => address(current().view, { ...current().asked, ...values });
export const change = (values) => (location.hash = changed(values));
