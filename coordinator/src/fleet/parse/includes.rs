//! Reads a template, and all those that it includes, imports or extends.

use std::io::ErrorKind;

use super::reader::Item;
use super::sources::{Sources, read_text};
use crate::plan::template::{self, scan};

const MAX_TEMPLATE: u64 = 1 << 20;
const MOST_TEMPLATES: usize = 2000;

impl Sources {
    /// Gives the name under which the template is kept.
    pub fn template(&mut self, item: &Item<'_>) -> Option<String> {
        let name = scan::tidy(item.text()?);
        if !self.templates.contains_key(&name) {
            self.templates.insert(name.clone(), self.text(item, MAX_TEMPLATE)?);
            let mut unread = vec![name.clone()];
            while let Some(next) = unread.pop() {
                if let Err((why, help)) = self.follow(&next, &mut unread) {
                    return item.fail(why, help);
                }
            }
        }
        Some(name)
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
                } else if self.templates.len() >= MOST_TEMPLATES {
                    return fail(format!("a fleet can have {MOST_TEMPLATES} templates"), "");
                }
                match read_text(&self.path(&name), MAX_TEMPLATE) {
                    Ok(text) => {
                        self.templates.insert(name.clone(), text);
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
