//! Reads a template, and all those that it includes, imports or extends.

use std::io::ErrorKind;

use muster_shared::text;

use super::reader::Item;
use super::sources::Sources;
use crate::fleet::limits::{MAX_TEMPLATE, MAX_TEMPLATE_BYTES, MAX_TEMPLATES};
use crate::fleet::typed::read_text;
use crate::plan::template::{self, scan};

impl Sources {
    /// Gives the name under which the template is kept.
    pub fn template(&mut self, item: &Item<'_>) -> Option<String> {
        let name = scan::tidy(item.text()?);
        if !self.templates.contains_key(&name) {
            let source = self.text(item, MAX_TEMPLATE)?;
            item.accept(self.keep(&name, source))?;
            let mut unread = vec![name.clone()];
            while let Some(next) = unread.pop() {
                if let Err((why, help)) = self.follow(&next, &mut unread) {
                    return item.fail(why, help);
                }
            }
        }
        Some(name)
    }

    fn keep(&mut self, name: &str, source: String) -> Result<(), String> {
        self.template_bytes += source.len();
        if self.templates.len() == MAX_TEMPLATES || self.template_bytes > MAX_TEMPLATE_BYTES {
            let most = text::bytes(MAX_TEMPLATE_BYTES as u64);
            return Err(format!("a fleet can have {MAX_TEMPLATES} templates, of {most} together"));
        }
        self.templates.insert(name.to_owned(), source);
        Ok(())
    }

    /// Checks a template, and reads those that it names.
    fn follow(&mut self, parent: &str, unread: &mut Vec<String>) -> Result<(), (String, &'static str)> {
        let source = self.templates.get(parent).cloned().unwrap_or_default();
        template::check(parent, &source).map_err(|why| (why, ""))?;
        scan::note_secrets(&source, &mut self.template_secrets);
        'references: for reference in scan::references(&source) {
            let fail = |why: String, help| Err((format!("template {parent} line {}: {why}", reference.line), help));
            let Some(first) = reference.names.first() else {
                let help = "write the name in quotes, and choose between several with {% if %}";
                return fail("the name of a template cannot be computed".to_owned(), help);
            };
            for name in reference.names.iter().flat_map(|name| scan::places(name, parent)) {
                if self.templates.contains_key(&name) {
                    continue 'references;
                }
                match read_text(&self.path(&name), MAX_TEMPLATE) {
                    Ok(source) => {
                        self.keep(&name, source).or_else(|why| fail(why, ""))?;
                        unread.push(name);
                        continue 'references;
                    }
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    Err(error) => return fail(format!("cannot read {name}: {error}"), ""),
                }
            }
            if !reference.may_be_missing {
                let help = "it is looked for beside the template that names it, then beside the fleet file";
                return fail(format!("there is no template {first}"), help);
            }
        }
        Ok(())
    }
}
